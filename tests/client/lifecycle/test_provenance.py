from monitor_client.lifecycle import provenance


def test_secrets_are_kept_out_of_the_command_line():
    typed = ["--token", "a", "--hf-token=b", "--tokens", "7", "T=ours", "h/?token=c&x", "hours"]
    kept = ("--token", "***", "--hf-token=***", "--tokens", "7", "T=***", "h/?token=***&x", "hours")

    assert provenance.command(typed, "ours") == kept
