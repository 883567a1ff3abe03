# shellcheck shell=bash
# Runs commands as stages, several at once, and ends with what failed. scripts/test reads this in.

logs=$(mktemp --directory)
trap 'rm -rf "$logs"' EXIT

# stage NAME COMMAND...: prints the command's output in one piece when it ends. A failure is kept
# for `finish`, so that the other stages still run.
stage() {
  local name=$1 log=$logs/$1.log start=$SECONDS outcome=passed
  local TIMEFORMAT='%0U s user, %0S s system'
  shift
  echo "== [$start s] $name"
  (time { ("$@") &>"$log" </dev/null; }) 2>"$log.time" || outcome=FAILED
  [[ $outcome == passed ]] || echo "$name" >>"$logs/failed"
  {
    flock 9
    cat "$log"
    printf '== %-28s %s, from %4d s to %4d s (%s)\n' \
      "$name" "$outcome" "$start" "$SECONDS" "$(<"$log.time")" | tee --append "$logs/times"
  } 9>"$logs/printing"
}

# Each failed test's name and panic, or torture's findings, or else the end of the log.
explain() {
  if grep --quiet '^failures:$' "$1"; then
    awk '/^failures:$/ { lists++; left = 0 }
         lists == 1 && /^---- .* ----$/ { left = 0; if (++tests <= 12) print }
         lists == 1 && /panicked at|^Error: / && tests <= 12 { left = 8 }
         lists == 2 && /^    / && ++names <= 40 { print "failed:", $1 }
         /^stack backtrace:|^note: run with/ { left = 0 }
         left-- > 0 && NF' "$1"
  elif grep --quiet ': FAILED' "$1"; then
    awk '/: FAILED/ { left = 20 } /^(\||[^ ]+: passed)/ { left = 0 } left-- > 0' "$1"
  else
    tail --lines 40 "$1"
  fi | cut --characters -400
}

# Failures come last, since only the end of a long log may be kept.
finish() {
  local name
  echo
  cat "$logs/times"
  awk '/^test result:/ { passed += $4; failed += $6 }
       END { printf "%d passed, %d failed\n", passed, failed }' "$logs"/*.log
  [[ -f $logs/failed ]] || exit 0
  while read -r name; do
    echo
    echo "== $name failed:"
    explain "$logs/$name.log"
  done <"$logs/failed"
  exit 1
}
