"""A model's config.pbtxt.

files.py           reads a config, and shows it as JSON
checks.py          fills in its defaults, and finds everything in it that would stop the model from loading
runtimes.py        tells what runs the model, and which fields that implements
instances.py       gives each instance group its devices
limits.py          reads the limits among its parameters
sequences.py       checks its sequence_batching
language_model.py  has the tensors that every language model has
"""

from forebay.pipelines.config.checks import find_problems, prepare
from forebay.pipelines.config.files import Config, as_dict, from_json, path_inside, read_config, read_model_file
from forebay.pipelines.config.instances import instance_count
from forebay.pipelines.config.runtimes import MODEL_FILES, runtime_of

__all__ = [
    "MODEL_FILES",
    "Config",
    "as_dict",
    "find_problems",
    "from_json",
    "instance_count",
    "path_inside",
    "prepare",
    "read_config",
    "read_model_file",
    "runtime_of",
]
