//! Lists the dashboard's files, to be embedded as they are.

use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=dashboard");
    let mut entries = Vec::new();
    for entry in fs::read_dir(Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("dashboard"))? {
        let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
        if path
            .extension()
            .is_some_and(|kind| ["html", "css", "js", "svg"].iter().any(|known| kind == *known))
        {
            entries.push(format!("({name:?}, include_str!({path:?}))"));
        }
    }
    entries.sort();
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("dashboard.rs"), format!("&[{}]", entries.join(",")))?)
}
