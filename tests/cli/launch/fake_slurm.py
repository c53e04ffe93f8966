"""`sbatch`, `srun` and `sacct` for one machine, as far as submitit needs them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

JOB = "71"


def sbatch(script):
    shutil.copy(script, "script.sh")  # submitit moves its own away
    Path("accounts").touch()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.Popen([sys.executable, "-I", __file__, "schedule", "script.sh"], **quiet)
    print(f"Submitted batch job {JOB}")


def schedule(script):
    """Runs the jobs of an array one after another."""
    text = Path(script).read_text()
    array = re.search(r"--array=0-(\d+)", text)
    place = {"SLURM_JOB_ID": JOB, "SLURM_NTASKS": re.search(r"--ntasks-per-node=(\d+)", text)[1]}
    for index in range(int(array[1]) + 1) if array else [None]:
        own = {"SLURM_ARRAY_JOB_ID": JOB, "SLURM_ARRAY_TASK_ID": str(index)} if array else {}
        failed = subprocess.call(["bash", script], env=os.environ | place | own)
        with Path("accounts").open("a") as accounts:
            name = f"{JOB}_{index}" if array else JOB
            print(name, "FAILED" if failed else "COMPLETED", "localhost", sep="|", file=accounts)


def srun(_unbuffered, _output, output, _error, error, *command):
    tasks = []
    for rank in range(int(os.environ["SLURM_NTASKS"])):
        fields = {"A": JOB, "j": JOB, "a": os.environ.get("SLURM_ARRAY_TASK_ID"), "t": str(rank)}
        logs = [Path(re.sub("%(.)", lambda m, f=fields: f[m[1]], p)) for p in (output, error)]
        logs[0].parent.mkdir(parents=True, exist_ok=True)
        own = {"SLURM_PROCID": str(rank), "SLURM_STEP_ID": "0", "ENVIRONMENT": "BATCH"}
        with logs[0].open("a") as out, logs[1].open("a") as err:
            tasks.append(subprocess.Popen(command, env=os.environ | own, stdout=out, stderr=err))
    sys.exit(any([task.wait() for task in tasks]))  # noqa: C419


def sacct(*_):
    print("JobID|State|NodeList", Path("accounts").read_text(), sep="\n", end="")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
