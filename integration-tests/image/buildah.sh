# shellcheck shell=bash disable=SC2034,SC2154
# Keeps buildah's images, containers and cache mounts below $cache, apart from any others on this machine.
export TMPDIR=$cache/tmp BUILDAH_RUNTIME=runc
buildah() { command buildah --root "$cache/storage" --runroot "$cache/run" --storage-driver overlay "$@"; }
image=localhost/weir:0.1.0
# By default buildah raises these, which takes a capability that root may lack.
limits=(--ulimit "nofile=$(ulimit -Hn)" --ulimit "nproc=$(ulimit -Hu | sed 's/unlimited/-1/')")
