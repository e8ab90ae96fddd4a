#!/bin/bash
#SBATCH --cpus-per-task=2
#SBATCH --export=ALL
#SBATCH --job-name=first
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output=slurm.log
#SBATCH --time=240

# The job starts in its own folder of the run directory.
job_folder=$PWD
umask go-w

# A login shell that is not bash does not pass `module` on.
if ! type module >/dev/null 2>&1; then
    for init in /etc/profile.d/modules.sh /etc/profile.d/*lmod.sh; do
        if [ -r "$init" ]; then . "$init"; break; fi
    done
fi

trap 'echo "slurm-bench: a setup line of the cluster file failed: $BASH_COMMAND" >&2; exit 78' ERR

trap - ERR

cd "$job_folder" || exit
exec python3 -I -S ../../code/node-0.1.0.pyz supervise
