from unittest.mock import Mock

from rl_client.envs.pool import worker


def test_a_wait_that_ctrl_c_interrupts_goes_on_and_a_closed_pipe_ends_it():
    pipe = Mock(poll=Mock(side_effect=[InterruptedError, True, BrokenPipeError]), recv=lambda: ("step", 1))
    assert [worker._next_request(pipe) for _ in range(2)] == [("step", 1), None]
