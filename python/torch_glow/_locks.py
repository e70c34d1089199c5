"""Locks that a child of `fork` finds free. They are to Python what runtime/mutex.h is to C++."""

import itertools
import os
import threading
import weakref

_listing = threading.RLock()
_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_held: "list[threading.RLock]" = []


def new_lock() -> "threading.RLock":
    """A reentrant lock. A fork waits until no other thread holds it."""
    with _listing:
        _locks.add(lock := threading.RLock())
    return lock


def _take_all() -> None:
    """It waits for one lock at a time and holds no other meanwhile, so it cannot deadlock."""
    awaited = _listing
    while True:
        awaited.acquire()
        taken = [awaited]
        for awaited in itertools.chain([_listing], _locks):
            if not awaited.acquire(blocking=False):
                break
            taken.append(awaited)
        else:
            _held.extend(taken)
            return
        _release(taken)


def _release(locks: "list[threading.RLock]") -> None:
    for lock in locks:
        lock.release()


def _release_all() -> None:
    taken, _held[:] = _held[:], []
    _release(taken)


os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
