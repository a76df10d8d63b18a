#!/bin/sh
# Stands in for an engine. Argument N is the token count that rank N reports, or "-" for none.
shift "${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-$RANK}}"
echo "[trtmc] KV cache rows=256 (bundle max=256)" >&2
[ "$1" != - ] || exit 0
# Each piece is written separately, as std::cerr does it, so the ranks' output gets interleaved.
for piece in "[trtmc.prefill] tokens=" "$1" " launches=" 1 " max_chunk=" "$1"; do
    printf %s "$piece" >&2
    sleep 0.01
done
echo >&2
