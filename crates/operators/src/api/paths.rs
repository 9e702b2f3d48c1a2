//! Which files pipelines may use on this node.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, bail, ensure};

/// All of a policy's directories are absolute and free of symbolic links.
#[derive(Clone, Debug, Default)]
pub struct PathPolicy {
    /// Relative paths start at the first of these directories.
    pub allowed: Vec<PathBuf>,
    pub denied: Vec<PathBuf>,
}

impl PathPolicy {
    /// Follows the links in `path`, and fails unless pipelines may use the result. The file need not exist.
    pub fn resolve(&self, path: &str) -> anyhow::Result<PathBuf> {
        let Some(base) = self.allowed.first() else {
            bail!("the agent allows no files; start it with --allow-path DIR")
        };
        let full = base.join(path);
        let existing =
            full.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok()).unwrap_or(Path::new("/"));
        let to_create = full.strip_prefix(existing)?;
        ensure!(
            !to_create.components().any(|part| part == Component::ParentDir),
            "{path} has `..` after a directory that does not exist"
        );
        let mut resolved =
            existing.canonicalize().with_context(|| format!("cannot follow {}", existing.display()))?;
        resolved.extend(to_create);
        let inside =
            |directories: &[PathBuf]| directories.iter().any(|directory| resolved.starts_with(directory));
        ensure!(
            inside(&self.allowed),
            "{} is outside the paths that the agent allows, such as {}",
            resolved.display(),
            base.display()
        );
        ensure!(
            !inside(&self.denied),
            "{} is among Weir's own files, its secrets, or another team's files",
            resolved.display()
        );
        Ok(resolved)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_spelling_leads_out_of_the_allowed_directory() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        let data = root.join("data");
        std::fs::create_dir_all(data.join("own")).unwrap();
        symlink(&root, data.join("link")).unwrap();
        symlink(root.join("missing"), data.join("dangling")).unwrap();
        let policy = PathPolicy { allowed: vec![data.clone()], denied: vec![data.join("own")] };
        assert_eq!(policy.resolve("new/out.jsonl").unwrap(), data.join("new/out.jsonl"));
        assert_eq!(policy.resolve("link/data/a").unwrap(), data.join("a"));
        for path in
            ["../x", "link/x", "dangling", "new/../../x", "own/store", root.join("data2").to_str().unwrap()]
        {
            assert!(policy.resolve(path).is_err(), "{path}");
        }
        assert!(PathPolicy::default().resolve("a").unwrap_err().to_string().contains("--allow-path"));
    }
}
