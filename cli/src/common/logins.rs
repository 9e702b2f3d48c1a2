//! Keeps what `weir login` has got, in a file that only its user can read.

use std::path::PathBuf;

use anyhow::Context;
use serde::{Deserialize, Serialize};

const FILE: &str = "logins.json";

#[derive(Serialize, Deserialize)]
pub struct Login {
    /// The token is sent to no other addresses than these.
    pub server: String,
    pub authorities_pem: String,
    /// It is empty after `weir logout`.
    pub token: String,
}

fn directory() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_CONFIG_HOME").filter(|own| !own.is_empty()).map(PathBuf::from);
    Some(named.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("weir"))
}

fn read() -> anyhow::Result<Vec<Login>> {
    let Some(path) = directory().map(|own| own.join(FILE)).filter(|path| path.exists()) else {
        return Ok(Vec::new());
    };
    let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(&path)?)?);
    read().with_context(|| format!("cannot read {}; remove it, and run `weir login`", path.display()))
}

fn covers(login: &Login, server: &str) -> bool {
    let addresses = |list| weir_mesh::addresses(list).map(weir_mesh::authority_of);
    addresses(server).all(|address| addresses(&login.server).any(|own| own == address))
}

pub fn find(server: &str) -> anyhow::Result<Option<Login>> {
    Ok(read()?.into_iter().rfind(|login| covers(login, server)))
}

pub fn keep(login: Login) -> anyhow::Result<()> {
    let mut all = read().unwrap_or_default();
    all.retain(|old| !covers(old, &login.server));
    all.push(login);
    let directory =
        directory().context("there is no home directory to keep the sign-in in; set XDG_CONFIG_HOME")?;
    weir_mesh::tls::authority::write_files(&directory, &[(FILE, &serde_json::to_string_pretty(&all)?)])
}
