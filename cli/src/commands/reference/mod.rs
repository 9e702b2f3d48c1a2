//! `reference`: the pages of the manual that are generated from the code.

mod api;
mod flags;

use std::path::PathBuf;

use anyhow::Context;
use serde_json::json;

use crate::common::output::{Outcome, Report};

const NOTICE: &str = "<!-- `weir reference docs/reference` writes this page from the code. -->\n";

#[derive(clap::Args)]
pub struct Args {
    /// Where to write the pages
    directory: PathBuf,
}

impl Args {
    pub fn run(self, command: clap::Command) -> Outcome {
        let pages = [
            ("operators.md", weir_operators::reference::markdown()),
            ("cli.md", flags::markdown(command)),
            ("api.md", api::markdown()?),
        ];
        let mut files = Vec::new();
        for (name, text) in pages {
            let path = self.directory.join(name);
            std::fs::create_dir_all(&self.directory)
                .and_then(|()| std::fs::write(&path, format!("{NOTICE}{text}")))
                .with_context(|| format!("cannot write {}", path.display()))?;
            files.push(path.display().to_string());
        }
        Report::done(files.join("\n"), json!({"files": files}))
    }
}

/// Makes a text fit in one cell of a table.
fn cell(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").replace('|', "\\|")
}
