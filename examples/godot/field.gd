# Holds the runners, and prints how they are doing.
extends Node2D

const RUNNERS = 8

var rounds = 0
var fetched = 0


func _enter_tree():
	for index in RUNNERS:
		var runner = preload("res://runner.gd").new()
		runner.home = Vector2(128 + 256 * (index % 4), 150 + 300 * (index / 4))
		runner.connect("round_ended", self, "_count")
		add_child(runner)


func _count(has_coin):
	rounds += 1
	fetched += int(has_coin)
	if rounds == 100:
		print("fetched %d of 100" % fetched)
		rounds = 0
		fetched = 0
