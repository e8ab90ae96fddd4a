from slurm_bench.node.simulator import server


def test_a_slow_start_reports_progress_so_that_it_is_not_taken_for_a_hang(monkeypatch, capsys):
    sleeps = []
    monkeypatch.setattr(server.time, "sleep", sleeps.append)
    server._load_weights(70.5)
    assert sleeps == [30, 30, 10.5]
    assert capsys.readouterr().out == "Loading weights: 30 of 70 s\nLoading weights: 60 of 70 s\n"
