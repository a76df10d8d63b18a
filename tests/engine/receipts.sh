#!/bin/sh
# Stands in for an engine. Argument N is the token count that rank N reports, or "-" for none.
shift "${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-$RANK}}"
echo "[trtmc] KV cache rows=256 (bundle max=256)" >&2
if [ "$1" != - ]; then
    echo "[trtmc.prefill] tokens=$1 launches=1 max_chunk=$1" >&2
fi
