"""Questions about processes."""

import psutil


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def children():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def listeners(*pids):
    connections = [each for pid in pids for each in psutil.Process(pid).net_connections("inet")]
    return {each.laddr for each in connections if each.status == psutil.CONN_LISTEN}
