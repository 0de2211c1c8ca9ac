"""The share of its host that this process may use."""


def count_cpus() -> int:
    """Respects CPU affinity and a container's quota, which `os.cpu_count()` ignores."""
    from joblib import cpu_count

    return int(cpu_count())
