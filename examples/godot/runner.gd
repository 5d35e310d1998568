# A body that has one second to touch its coin. Its methods are those of the add-on's AIController.
extends KinematicBody2D

signal round_ended(has_coin)

const SPEED = 200.0
const DISTANCE = 100.0
const RADIUS = 12.0
const TICKS = 60

var home = Vector2()
var reward = 0.0
var done = false
var needs_reset = false
var _coin = Area2D.new()
var _velocity = Vector2()
var _ticks = 0
var _had_coin = false


func _init():
	add_to_group("AGENT")


func _ready():
	for body in [self, _coin]:
		var collider = CollisionShape2D.new()
		collider.shape = CircleShape2D.new()
		collider.shape.radius = RADIUS
		body.add_child(collider)
	collision_mask = 0  # Runners pass through each other.
	_coin.set_as_toplevel(true)
	add_child(_coin)
	_reset()


func _physics_process(_delta):
	if needs_reset:
		_reset()
	var before = position.distance_to(_coin.position)
	move_and_slide(_velocity)
	reward += (before - position.distance_to(_coin.position)) / DISTANCE
	_ticks += 1
	# For two ticks after a reset, the physics engine still reports the overlap from before it.
	_had_coin = _ticks > 2 and _coin.overlaps_body(self)
	if _had_coin or _ticks == TICKS:
		reward += float(_had_coin)
		done = true
		emit_signal("round_ended", _had_coin)
		_reset()
	update()


func _draw():
	draw_circle(Vector2(), RADIUS, Color.white)
	draw_circle(_coin.position - position, RADIUS, Color.gold)


func _reset():
	needs_reset = false
	_ticks = 0
	position = home
	_coin.position = home + Vector2(DISTANCE, 0).rotated(TAU * randf())


func get_obs_space():
	return {"obs": {"size": [2], "space": "box"}}


func get_action_space():
	return {"move": {"size": 2, "action_type": "continuous"}, "brake": {"size": 2, "action_type": "discrete"}}


func get_obs():
	var offset = (_coin.position - position) / DISTANCE
	return {"obs": [offset.x, offset.y]}


func set_action(action):
	_velocity = SPEED * Vector2(action["move"][0], action["move"][1]) * (1 - action["brake"])
