"""Run a vLLM server configured for a recipe, as a rollout engine for runs on other hosts.

Any client that can reach its port can replace its weights and call its workers' methods. Use a private network only.

examples:
  grpo vllm recipe=mine.yaml --devices cuda:0,1 --host 10.0.0.7
  grpo train recipe=mine.yaml rollout.servers=http://10.0.0.7:8000
"""

from argparse import ArgumentParser, Namespace

from grpo.cli import train
from grpo.cli.arguments import parse_recipe


def add_arguments(parser: ArgumentParser) -> None:
    train.add_arguments(parser)
    parser.add_argument("--devices", default="cuda:0", help="cpu, or GPUs such as cuda:0,1 for tensor parallelism")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000")


def run_command(arguments: Namespace) -> int:
    from grpo.training.preflight import prepare_job

    arguments.settings.append(f'rollout.servers=["{arguments.devices}"]')  # so that the devices are validated
    job = prepare_job(parse_recipe(arguments).model_copy(update={"output_dir": None}))

    from grpo.orchestration.engine_factory import choose_lora_rank
    from grpo.training.factory import encode_job
    from rewards.redaction import redact_message
    from rollouts.model.adapter_files import read_adapter_config
    from rollouts.model.device import select_hardware
    from rollouts.model.loading import open_model
    from rollouts.vllm.config import VllmConfig
    from rollouts.vllm.server_process import ServerProcess

    recipe = job.recipe
    source = open_model(recipe.model.name, recipe.model.image_size, recipe.model.revision)
    hardware = select_hardware(arguments.devices.partition(":")[0], source.resolve_dtype(recipe.model.dtype))
    lora_rank = None  # stays None with modules_to_save, as such a run sends merged weights
    if recipe.model.adapter:
        adapter_config = read_adapter_config(recipe.model.adapter)
        if not adapter_config.get("modules_to_save"):
            lora_rank = adapter_config["r"]
    elif recipe.lora and not recipe.lora.modules_to_save:
        lora_rank = recipe.lora.rank
    lora_rank = choose_lora_rank(lora_rank, recipe.rollout, source, hardware.dtype, hardware.device.type)
    max_length = encode_job(job, source)[2]
    config = VllmConfig(source, hardware.dtype, max_length, lora_rank, recipe.rollout.vllm, redact_message)
    server = ServerProcess(config, arguments.devices, None, arguments.host, arguments.port)
    print(f"Starting vLLM at {server.url}", flush=True)
    server.wait()
    return 1
