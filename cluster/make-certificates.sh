#!/bin/sh
# A private authority, and a directory for each role with all that the role needs.
set -eu
[ $# -ge 1 ] || { echo "usage: $0 NEW_DIRECTORY [DAYS]" >&2; exit 2; }
days=${2:-365}
case $days in *[!0-9]* | 0*) echo "error: DAYS must be a whole number above 0" >&2; exit 2 ;; esac

umask 077
mkdir -- "$1" # fails if it exists, so that no key is replaced
cd -- "$1"

# issue NAME DIRECTORY OPTION...
issue() {
    name=$1 directory=$2
    shift 2
    mkdir "$directory"
    openssl ecparam -name prime256v1 -genkey -noout -out "$directory/key.pem"
    openssl req -new -x509 -config /dev/null -key "$directory/key.pem" -out "$directory/cert.pem" \
        -subj "/CN=dist-logreg $name" -days "$days" "$@"
}

issue authority authority -addext basicConstraints=critical,CA:TRUE -addext keyUsage=keyCertSign
for role in scheduler worker client; do
    issue "$role" "$role" -CA authority/cert.pem -CAkey authority/key.pem \
        -addext basicConstraints=CA:FALSE
    cp authority/cert.pem "$role/ca.pem"
done
echo "Copy scheduler/, worker/ and client/ from $1 to their hosts. Keep authority/ to yourself."
