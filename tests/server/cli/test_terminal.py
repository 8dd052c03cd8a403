from monitor_server.cli.terminal import Terminal


def test_a_table_is_aligned_by_the_width_of_its_letters(capsys):
    rows = [("模型", "5", "a"), ("x", "1,000", "b\x1b")]

    Terminal().print_table(["ID", "ROWS", "NAME"], rows, numeric="ROWS")

    lines = ["ID     ROWS  NAME", "模型      5  a", "x     1,000  b\\x1b"]
    assert capsys.readouterr().out.splitlines() == lines
