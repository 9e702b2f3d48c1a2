//! The store is an SQLite or a PostgreSQL database. Rows hold `weir.v1` messages, beside the columns to find them by.

pub mod audit;
pub mod backup;
mod decisions;
mod files;
pub mod history;
pub mod postgres;
pub mod savings;
mod sql;
mod sqlite;
mod state;
#[cfg(test)]
mod tests;

use std::{path::Path, sync::Arc};

pub use decisions::Selection;
use postgres::{Fence, Postgres, Server};
use weir_mesh::file_store::FileStore;

pub const FILE: &str = "weir.db";

/// Returns the directory of the files that pipelines carry. With PostgreSQL it is only a cache.
pub fn files(data_dir: &Path) -> FileStore {
    FileStore { directory: data_dir.join("files"), takes_files: true, owner: None }
}

pub struct Store(Box<dyn sql::Sql>);

impl Store {
    pub fn open(path: &Path) -> anyhow::Result<Store> {
        Ok(Store(Box::new(sqlite::open(path)?)))
    }

    pub fn on(server: &Arc<Server>, fence: Fence) -> Store {
        Store(Box::new(Postgres::new(server, Some(fence))))
    }
}
