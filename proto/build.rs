//! Compiles the contracts with protox, so that no system `protoc` is needed.

use std::{env, error::Error, fs, path::PathBuf};

fn compile(directory: &str) -> Result<protox::Compiler, Box<dyn Error>> {
    let mut files =
        fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.sort();
    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_source_info(true).include_imports(true).open_files(files)?;
    Ok(compiler)
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=weir");
    let generator = || tonic_prost_build::configure().btree_map(".").bytes(".").build_transport(false);

    let worker = compile("weir/worker/v1")?;
    generator().extern_path(".weir.v1", "crate::v1").compile_fds(worker.file_descriptor_set())?;

    let public = compile("weir/v1")?;
    let descriptors = PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin");
    fs::write(descriptors, public.encode_file_descriptor_set())?;
    generator().codec_path("crate::codec::Codec").compile_fds(public.file_descriptor_set())?;
    Ok(())
}
