#!/bin/sh
# Run a command with dask.yaml, and with one role's certificates as Dask's TLS settings.
set -eu
[ $# -ge 2 ] || { echo "usage: $0 CERTIFICATES|--no-tls COMMAND..." >&2; exit 2; }

# Dask reads this before the user's own files, which can override it.
DASK_ROOT_CONFIG=${DASK_ROOT_CONFIG:-$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)/dask.yaml}
export DASK_ROOT_CONFIG

if [ "$1" = --no-tls ]; then
    echo "warning: without TLS, whoever can reach this cluster can run code on it" >&2
    export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=False
else
    for file in ca.pem cert.pem key.pem; do
        [ -r "$1/$file" ] || { echo "error: cannot read $1/$file; see make-certificates.sh" >&2; exit 1; }
    done
    directory=$(CDPATH='' cd -- "$1" && pwd)
    export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True
    export DASK_DISTRIBUTED__COMM__TLS__CA_FILE="$directory/ca.pem"
    for role in SCHEDULER WORKER CLIENT; do
        export "DASK_DISTRIBUTED__COMM__TLS__${role}__CERT=$directory/cert.pem"
        export "DASK_DISTRIBUTED__COMM__TLS__${role}__KEY=$directory/key.pem"
    done
fi
shift
exec "$@"
