# Runs shell functions as steps. Those in the background use the cores that the others leave idle,
# and keep their output in $scratch until they are finished.
declare -A started

heading() { printf '\n== %s (at %d s)\n' "${1//_/ }" $SECONDS; }

run() {
  heading "$1"
  "$1"
}

start() {
  set -m # A process group of its own, so that stop_steps reaches its children.
  (
    renice -n 10 $BASHPID >/dev/null
    "$1"
  ) </dev/null &>"$scratch/$1.log" &
  started[$1]=$!
  set +m
}

finish() {
  local step status=0
  for step; do
    wait "${started[$step]}" || status=$?
    unset "started[$step]"
    heading "$step"
    cat "$scratch/$step.log"
    if ((status)); then exit $status; fi
  done
}

stop_steps() {
  local group
  for group in "${started[@]}"; do kill -- "-$group" 2>/dev/null || true; done
  wait
}
