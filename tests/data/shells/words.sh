#!/usr/bin/env bash
set -euo pipefail
HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
FILE="my models/模型-Q4_K_M.gguf" EMPTY=
readonly SPLIT="-a   b" SIZE=$(( 4 * (1024 + 1024) ))
: "${LATE:=7}"
LIST=(one "two words"   # a comment
      'it'\''s')
LIST+=("$SIZE")
NONE=()
llama-server "$HERE/$FILE" $SPLIT "$SPLIT" $EMPTY "$EMPTY" "${LIST[@]}" "${LIST[*]}" "$LIST"
llama-server "${FILE##*/}" "${FILE%.gguf}" "${FILE%%/*}" "${FILE#my }" "${LIST[1]}" "${#LIST[@]}" "${FILE^^}"
llama-server ${UNSET:-a b} "${UNSET:-a b}" "${EMPTY-x}" "${EMPTY:-x}" ${UNSET:+no} ${SIZE:+-c $SIZE} $LATE $((SIZE / 3))
llama-server ${NONE[@]+"${NONE[@]}"} ${LIST[@]+"${LIST[@]}"} "$@" "${NONE[@]}" end
llama-server a\ b "c\"d" 'e\f' "g\h" "\$i" j#k "l"'m'n '{"a": false}' $'o p' \
    -ot "blk\.(1|2)\.ffn=CPU" `# between lines` \
    last 2>/dev/null
SIZE2=1 llama-server "${SIZE2:-unset}"
export A=1 B="x y"
A=2
llama-server $A "$B"; unset A; llama-server "${A:-gone}"
cat >/dev/null <<END
llama-server not this
END
