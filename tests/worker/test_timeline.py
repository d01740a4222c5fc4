from embbench.worker.rank import StageTime, stage_times_us

FORWARD, BACKWARD = ["lookup", "waiting", "exchange"], ["exchange", "lookup", "waiting"]


def times(stages, *by_rank):
    readings = [[StageTime(*reading) for reading in rank] for rank in by_rank]
    return [stage_times_us(stages, readings, rank) for rank in range(len(by_rank))]


def test_ranks_that_had_their_cores_keep_their_times():
    assert times(FORWARD, [(900,), (20,), (300, 0, 50)], [(100,), (820,), (310, 0, 50)]) == [
        {"lookup": 900, "waiting": 20, "exchange": 300},
        {"lookup": 100, "waiting": 820, "exchange": 310},
    ]


def test_one_ranks_wait_in_its_lookup_is_not_the_others_waiting():
    heavy, light = times(BACKWARD, [(300,), (900,), (20,)], [(350,), (100,), (8770,)])
    assert (heavy["waiting"], light["waiting"]) == (20, 770)


def test_the_quicker_rank_that_lost_its_core_holds_nobody_up():
    heavy, light = times(FORWARD, [(900,), (7220,), (300,)], [(100,), (20,), (300,)])
    assert (heavy["waiting"], light["waiting"]) == (20, 820)


def test_any_ranks_wait_is_taken_off_an_exchange_down_to_its_cpu_time():
    assert times(["exchange"], [(4300, 0, 50)], [(4300, 4000, 50)]) == [{"exchange": 300}] * 2
    assert times(["exchange"], [(4300, 4000, 250)], [(4300, 4000, 200)]) == [
        {"exchange": 250},
        {"exchange": 200},
    ]
