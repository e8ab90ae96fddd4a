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
{{ setup }}
trap - ERR

cd "$job_folder" || exit
exec {{ supervisor }}
