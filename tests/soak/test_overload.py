from benchmarks import overload


def test_the_costliest_input_is_answered_under_a_memory_cap(tmp_path, cached_kernels):
    """Past the cap, an allocation fails and a request gets the wrong status, which `on_the_engine` asserts."""
    assert len(overload.on_the_engine(tmp_path)) == len(list(overload.bodies())) + 1
