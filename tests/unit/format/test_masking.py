import pytest

from graphlog.format.masking import masked_command


@pytest.mark.parametrize(
    ("command", "masked"),
    [
        ("--hf-token abc --lr 3", "--hf-token *** --lr 3"),
        ("--wandb_key=abc --accessKey abc", "--wandb_key=*** --accessKey ***"),
        ("db.password=abc seed=1", "db.password=*** seed=1"),
        ('{"secret":"abc"}', '{"secret":***'),
        ("postgres://me:abc@db/x", "postgres://***@db/x"),
        ("https://store/x?sig=abc", "https://store/x?sig=***"),
        ("--login hf_abcdefghijklmnop", "--login ***"),
        ("--use-auth --steps 3", "--use-auth --steps 3"),
        (
            "--max-tokens 5 --tokenizer gpt2 --author me",
            "--max-tokens 5 --tokenizer gpt2 --author me",
        ),
    ],
)
def test_secrets_on_the_command_line(command, masked):
    assert masked_command(command.split(), {}) == masked.split()


def test_values_of_secret_variables_are_masked_wherever_they_stand():
    environ = {
        "MY_SECRET": "first-value",
        "OTEL_EXPORTER_OTLP_HEADERS": "a=Basic%20second-value",
        "PWD": "/home/project",
    }
    command = ["/home/project/train.py", "--note=first-value!", "second-value"]
    assert masked_command(command, environ) == ["/home/project/train.py", "--note=***!", "***"]
