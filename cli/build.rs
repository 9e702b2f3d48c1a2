//! `weir` runs workers too, so it is linked as `weir-agent` is. The build script there gives the reason.

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    let has = |name, part| std::env::var(name).is_ok_and(|value| value.contains(part));
    if has("TARGET", "linux-gnu") && !has("CARGO_CFG_TARGET_FEATURE", "crt-static") {
        println!("cargo:rustc-link-arg-bins=-no-pie");
    }
}
