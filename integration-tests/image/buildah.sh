# shellcheck shell=bash disable=SC2034,SC2154
# Keeps buildah's images, containers and cache mounts below $cache, apart from any others on this machine.
export TMPDIR=$cache/tmp BUILDAH_RUNTIME=runc
buildah() { command buildah --root "$cache/storage" --runroot "$cache/run" --storage-driver overlay "$@"; }
image=localhost/weir:0.1.0
# By default buildah raises these, which takes a capability that root may lack.
limits=(--ulimit "nofile=$(ulimit -Hn)" --ulimit "nproc=$(ulimit -Hu | sed 's/unlimited/-1/')")

# Makes an image of a minimal Debian and the packages given, unless it exists.
debian() {
    local name=$1 container
    [ -z "$(buildah images --quiet "$name" 2>/dev/null)" ] || return 0
    # Without mounts, the packages' scripts cannot reach this machine's /proc, /sys or /dev.
    env TMPDIR=/tmp mmdebstrap --quiet --mode=root --skip=chroot/mount --variant=minbase ${2:+"--include=$2"} \
        --dpkgopt='path-exclude=/usr/share/'{info,locale,man}'/*' --dpkgopt=force-unsafe-io \
        bookworm "$TMPDIR/debian.tar"
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$TMPDIR/debian.tar" /
    buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    buildah commit --quiet --rm "$container" "$name" >/dev/null
    rm "$TMPDIR/debian.tar"
}
