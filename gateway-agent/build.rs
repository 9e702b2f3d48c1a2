//! Links `weir-agent` at a fixed address. The loader would otherwise rewrite nearly 1 MiB of pointers in each
//! worker, which is half of an idle one's memory. Libraries, the heap and stacks still get random addresses.

use std::env::var;

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    let is_static = var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|features| features.contains("crt-static"));
    if var("TARGET").is_ok_and(|target| target.contains("linux-gnu")) && !is_static {
        println!("cargo:rustc-link-arg-bins=-no-pie");
    }
}
