#!/usr/bin/env bash
# What the adapter does inside a task's container: install, version, run SESSION LOGS, stop SESSION, export SESSION LOGS.
set -euo pipefail
kit=$(dirname "$0") session=${2-} logs=${3-}
export DAWAM_HOME=$kit/state/home
# The task's container is the sandbox. Tasks install packages and change system files, and nobody is there to approve.
export DAWAM_SANDBOX=false
# Dawam's Python stays off PATH, and ignores the image's PYTHON variables, so the task's own is as it was.
python=("$kit/env/bin/python" -I -X utf8)
dawam=("${python[@]}" -m dawam)

case $1 in
install)
  chmod a+rx "$kit" "$kit"/*
  # Many images have no certificates.
  "$kit/micromamba-$(uname -m)" create --quiet --yes --no-rc --ssl-verify "${SSL_CERT_FILE:-$kit/cacert.pem}" \
    --root-prefix "$kit/mamba" --prefix "$kit/env" --channel conda-forge python=3.12 pip 'temporalio-cli>=1.7,<2'
  "${python[@]}" -m pip install --quiet --no-cache-dir --constraint "$kit/constraints.txt" "$kit"/dawam-*.whl
  install -d -m 1777 "$kit/state"
  ;;
version)
  "${dawam[@]}" --version | cut -d ' ' -f 2
  ;;
run)
  PATH=$kit/env/bin:$PATH "${dawam[@]}" up >"$logs/worker.txt"
  # `run` alone would close the session at its answer, and so end a server that the task's tests expect to find.
  # With a worker of its own, the session stays open for as long as the container does.
  setsid "${dawam[@]}" worker </dev/null >>"$logs/worker.txt" 2>&1 &
  worker=$!
  "${dawam[@]}" run - --session "$session" --task-queue dawam <"$kit/state/$session.md" >"$logs/run.txt" 2>&1 &
  run=$! status=0
  wait -n || status=$?
  if ! kill -0 "$worker" 2>/dev/null; then
    kill "$run" || true
    tail "$logs/worker.txt" >&2
    exit 1
  fi
  # Harbor reads a failure's kind, such as a rate limit, from the output.
  tail -n 3 "$logs/run.txt"
  exit "$status"
  ;;
stop)
  "${dawam[@]}" stop "$session"
  ;;
export)
  cd "$logs"
  trajectory=$("${dawam[@]}" log "$session" --atif --images images)
  printf '%s\n' "$trajectory" >trajectory.json
  ;;
esac
