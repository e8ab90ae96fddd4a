# with-modules.sh COMMAND...: start a program with this folder in front of whatever PYTHONPATH its image has.
export PYTHONPATH="${0%/*}${PYTHONPATH:+:$PYTHONPATH}"
exec "$@"
