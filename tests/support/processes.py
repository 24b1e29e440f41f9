"""Runs a function in another process, and brings back what it returns or raises."""

import multiprocessing
import pickle

import pytest

METHODS = ["fork", pytest.param("spawn", marks=pytest.mark.slow)]
# Python warns of any fork from a process with threads, and sharing a buffer starts one.
allow_forks = pytest.mark.filterwarnings("ignore:.*(use of fork|This DataLoader will create)")


def _run(pipe, function, arguments):
    try:
        outcome = function(*arguments), None
    except BaseException as error:
        outcome = None, error
    pipe.send_bytes(pickle.dumps(outcome))


class Child:
    def __init__(self, function, *arguments, method="fork"):
        context = multiprocessing.get_context(method)
        self._pipe, other_end = context.Pipe(duplex=False)
        self.process = context.Process(target=_run, args=(other_end, function, arguments))
        self.process.start()
        other_end.close()

    def result(self):
        try:
            assert self._pipe.poll(120), "the child hangs"
            value, error = pickle.loads(self._pipe.recv_bytes())
        finally:
            self.kill()
        if error is not None:
            raise error
        return value

    def kill(self):
        self.process.kill()
        self.process.join()
        self._pipe.close()


def in_child(function, *arguments, method="fork"):
    return Child(function, *arguments, method=method).result()
