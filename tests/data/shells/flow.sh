#!/usr/bin/env bash
die() { echo "$*" >&2; exit 1; }
is_on() { case "$1" in 1|yes) return 0;; *) return 1;; esac; }
function start {
    local name=$1 size="${2:-512}"
    shift
    llama-server "$name" "$size" $# "$@"
}
MODE=${MODE:-fast} A=()
while [[ $# -gt 0 ]]; do
    case "$1" in
        --big) MODE=big; shift ;;
        *) die "what?" ;;
    esac
done
[ -n "$MODE" ] || die "no mode"
if [ "$MODE" = slow ]; then A+=(slow)
elif [[ $MODE == f* && -z ${NOPE:-} ]]; then
    A+=(fast)
    if (( ${#A[@]} > 0 )); then A+=(nested); fi
else
    A+=(neither)
fi
N=3
[ $N -lt 2 ] && A+=(small) || A+=(large)
test $N -ne 3 && A+=(never)
if ! is_on "${LOCK:-0}"; then A+=(unlocked); fi
is_on yes && { A+=(on); A+=(twice); }
(( N >= 3 )) && A+=(three)
mine() { local N=9; SHARED=$N; }
mine
llama-server $N $SHARED
start first
start second 1024 "${A[@]}"
for size in 1 2 3 4; do
    [ $size = 2 ] && continue
    [ $size = 4 ] && break
    llama-server loop $size
done
( exit 0 )
exec llama-server last
