# The game's side of the protocol. In a game of your own, the add-on's Sync node does this.
extends Node

const ACTION_REPEAT = 8

var _stream = StreamPeerTCP.new()
var _answer_due = ""
var _ticks = 0
onready var _agents = get_tree().get_nodes_in_group("AGENT")


func _ready():
	var port = 11008
	for argument in OS.get_cmdline_args():
		if argument.begins_with("--port="):
			port = int(argument.trim_prefix("--port="))
	_stream.connect_to_host("127.0.0.1", port)
	while _stream.get_status() == StreamPeerTCP.STATUS_CONNECTING:
		OS.delay_msec(1)
	if _stream.get_status() != StreamPeerTCP.STATUS_CONNECTED:
		printerr("No bridge is listening on port %d." % port)
		get_tree().quit(1)
		return
	_stream.set_no_delay(true)


func _physics_process(_delta):
	_ticks += 1
	if _ticks % ACTION_REPEAT:
		return
	if _answer_due:
		var answer = {"type": _answer_due, "obs": [], "reward": [], "done": []}
		for agent in _agents:
			answer.obs.append(agent.get_obs())
			answer.reward.append(agent.reward)
			answer.done.append(agent.done)
			agent.reward = 0.0
			agent.done = false
		_send(answer)
	_answer_due = ""
	while not _answer_due:
		_follow(_receive())


func _follow(message):
	match message.type:
		"env_info":
			_send({
				"type": "env_info",
				"n_agents": len(_agents),
				"observation_space": _agents[0].get_obs_space(),
				"action_space": _agents[0].get_action_space(),
			})
		"reset":
			for agent in _agents:
				agent.needs_reset = true
			_answer_due = "reset"
		"action":
			for index in len(_agents):
				_agents[index].set_action(message.action[index])
			_answer_due = "step"
		"close":
			get_tree().quit()
			set_physics_process(false)
			_answer_due = "nothing"


func _send(message):
	_stream.put_utf8_string(JSON.print(message))


func _receive():
	var header = _stream.get_data(4)
	if header[0] != OK:
		return {"type": "close"}
	var length = StreamPeerBuffer.new()
	length.data_array = header[1]
	return parse_json(_stream.get_utf8_string(length.get_u32()))
