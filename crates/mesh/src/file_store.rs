//! The files that operators carry, each under the SHA-256 of its content.

use std::{
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::{Request, Response, Status, Streaming};
use weir_model::refusal;
use weir_proto::v1::{self as pb, file_service_server::FileService};

use crate::{
    private,
    tls::{Role, access::Caller, hex},
};

pub const LARGEST_FILE: u64 = 256 << 20;
const PIECE_BYTES: u64 = 64 << 10;
const PIECE_WAIT: Duration = Duration::from_secs(60);
/// An operator that comes back, or a revision that is put back, finds its files still there.
pub const KEPT_UNUSED: Duration = Duration::from_secs(86_400);

#[derive(Clone, Debug, Default)]
pub struct FileStore {
    pub directory: PathBuf,
    /// Whether callers may add to it.
    pub takes_files: bool,
    /// The user and the group that its files are given to, where workers run as another user.
    pub owner: Option<(u32, u32)>,
}

/// Serves a store. `may_fetch` says whether a node runs a pipeline that carries the file with some hash.
pub struct FileServer<F> {
    pub files: FileStore,
    pub may_fetch: F,
}

/// A file's hash and size.
pub fn identify(path: &Path) -> io::Result<(String, u64)> {
    let (mut file, mut digest, mut size) = (fs::File::open(path)?, Sha256::new(), 0);
    let mut piece = vec![0; PIECE_BYTES as usize];
    while let read @ 1.. = io::Read::read(&mut file, &mut piece)? {
        digest.update(&piece[..read]);
        size += read as u64;
    }
    Ok((hex(digest), size))
}

pub fn pieces(file: tokio::fs::File) -> impl Stream<Item = io::Result<Bytes>> {
    stream::try_unfold(file, async |mut file| {
        let mut piece = Vec::with_capacity(PIECE_BYTES as usize);
        (&mut file).take(PIECE_BYTES).read_to_end(&mut piece).await?;
        Ok((!piece.is_empty()).then(|| (piece.into(), file)))
    })
}

impl FileStore {
    /// `None` for what is not a hash, and so could name any path.
    pub fn path(&self, sha256: &str) -> Option<PathBuf> {
        let is_hash = sha256.len() == 64 && sha256.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'));
        is_hash.then(|| self.directory.join(sha256))
    }

    pub fn has(&self, file: &pb::CarriedFile) -> bool {
        let stored = self.path(&file.sha256).and_then(|path| path.metadata().ok());
        stored.is_some_and(|stored| stored.len() == file.size_bytes)
    }

    /// How much of it is here, whole or on its way in.
    pub fn bytes_of(&self, file: &pb::CarriedFile) -> u64 {
        let size =
            |path: PathBuf| path.with_extension("partial").metadata().or_else(|_| path.metadata()).ok();
        self.path(&file.sha256).and_then(size).map_or(0, |found| found.len())
    }

    /// Stores the pieces, unless their hash is not the `expected` one, and returns it.
    pub async fn receive(
        &self,
        expected: Option<&str>,
        mut pieces: impl Stream<Item = Result<Bytes, Status>> + Unpin,
    ) -> Result<String, Status> {
        let name = expected.and_then(|expected| self.path(expected));
        let name = name.unwrap_or_else(|| self.directory.join(format!("{:016x}", rand::random::<u64>())));
        let partial = name.with_extension("partial");
        let unwritable = |error| Status::internal(format!("cannot write {}: {error}", partial.display()));
        let store = async {
            let file = private::create_directory(&self.directory).and_then(|()| private::create(&partial));
            let mut file = tokio::fs::File::from(file.map_err(unwritable)?);
            let (mut digest, mut size) = (Sha256::new(), 0);
            let stalled = |_| Status::deadline_exceeded("the file stopped coming");
            while let Some(piece) = tokio::time::timeout(PIECE_WAIT, pieces.next()).await.map_err(stalled)? {
                let piece = piece?;
                size += piece.len() as u64;
                if size > LARGEST_FILE {
                    return Err(refusal::bad_field("data", "a file may be at most 256 MiB"));
                }
                digest.update(&piece);
                file.write_all(&piece).await.map_err(unwritable)?;
            }
            let sha256 = hex(digest);
            if expected.is_some_and(|expected| expected != sha256) {
                return Err(Status::data_loss("the file arrived with the wrong hash"));
            }
            file.flush().await.and(file.sync_all().await).map_err(unwritable)?;
            self.hand_over(&partial).map_err(unwritable)?;
            tokio::fs::rename(&partial, self.directory.join(&sha256)).await.map_err(unwritable)?;
            Ok(sha256)
        };
        store.await.inspect_err(|_| drop(fs::remove_file(&partial)))
    }

    fn hand_over(&self, path: &Path) -> io::Result<()> {
        self.owner.map_or(Ok(()), |(user, group)| std::os::unix::fs::lchown(path, Some(user), Some(group)))
    }

    /// Makes its directory, and leaves the files in it to their owner alone.
    pub fn open(self) -> io::Result<FileStore> {
        private::create_passage(&self.directory)?;
        fs::read_dir(&self.directory)?.try_for_each(|entry| self.hand_over(&entry?.path()))?;
        private::restrict(&self.directory);
        Ok(self)
    }

    /// Whether it is there. If so, it counts as used now.
    fn touch(&self, sha256: &str) -> bool {
        let file = self.path(sha256).and_then(|path| fs::File::open(path).ok());
        file.is_some_and(|file| file.set_modified(SystemTime::now()).is_ok())
    }

    /// Removes what has not been in use for a day.
    pub fn sweep<'a>(&self, in_use: impl Iterator<Item = &'a pb::Pipeline>) {
        let operators = in_use.flat_map(|pipeline| &pipeline.operators);
        let in_use: HashSet<&str> =
            operators.flat_map(|operator| operator.files.values()).map(|file| file.sha256.as_str()).collect();
        in_use.iter().for_each(|sha256| _ = self.touch(sha256));
        for entry in fs::read_dir(&self.directory).into_iter().flatten().flatten() {
            let unused = entry.metadata().ok().and_then(|file| file.modified().ok()?.elapsed().ok());
            if unused.is_some_and(|unused| unused > KEPT_UNUSED)
                && !in_use.contains(&*entry.file_name().to_string_lossy())
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl<F: Fn(&str, &str) -> bool + Send + Sync + 'static> FileService for FileServer<F> {
    type GetFileStream = BoxStream<'static, Result<pb::GetFileResponse, Status>>;

    async fn find_missing_files(
        &self,
        request: Request<pb::FindMissingFilesRequest>,
    ) -> Reply<pb::FindMissingFilesResponse> {
        let mut sha256 = request.into_inner().sha256;
        sha256.retain(|sha256| !self.files.touch(sha256));
        Ok(Response::new(pb::FindMissingFilesResponse { sha256 }))
    }

    async fn put_file(&self, request: Request<Streaming<pb::PutFileRequest>>) -> Reply<pb::PutFileResponse> {
        if !self.files.takes_files {
            return Err(Status::unimplemented("only the analyzer takes files"));
        }
        let sha256 = self.files.receive(None, request.into_inner().map(|piece| Ok(piece?.data))).await?;
        Ok(Response::new(pb::PutFileResponse { sha256 }))
    }

    async fn get_file(&self, request: Request<pb::GetFileRequest>) -> Reply<Self::GetFileStream> {
        let sha256 = &request.get_ref().sha256;
        if let Some(Caller { role: Ok(Role::Agent(node)), .. }) = Caller::of(&request)
            && !(self.may_fetch)(&node, sha256)
        {
            return Err(Status::permission_denied(format!("{node} runs no pipeline that carries this file")));
        }
        let path = self.files.path(sha256);
        let path =
            path.ok_or_else(|| refusal::bad_field("sha256", "`sha256` must be 64 lowercase hex digits"))?;
        let file = tokio::fs::File::open(path)
            .await
            .map_err(|_| refusal::not_found("file", sha256, "there is no such file".to_owned()))?;
        Ok(Response::new(pieces(file).map(|data| Ok(pb::GetFileResponse { data: data? })).boxed()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    #[tokio::test]
    async fn only_a_file_with_the_right_hash_is_kept_and_only_while_it_is_used() {
        let directory = tempfile::tempdir().unwrap();
        let store = FileStore { directory: directory.path().join("files"), takes_files: false, owner: None };
        let sent = |last: &'static str| stream::iter([Ok("ab".into()), Ok(last.into())]);
        assert_eq!(store.receive(Some(ABC), sent("x")).await.unwrap_err().code(), tonic::Code::DataLoss);
        assert_eq!(fs::read_dir(&store.directory).unwrap().count(), 0);
        store.receive(Some(ABC), sent("c")).await.unwrap();
        let unused = store.path(&store.receive(None, sent("d")).await.unwrap()).unwrap();
        assert_eq!(store.path("../agent.id"), None);

        let file = pb::CarriedFile { sha256: ABC.into(), size_bytes: 3, executable: false };
        let operator = pb::Operator { files: [("a".into(), file.clone())].into(), ..Default::default() };
        let pipeline = Some(pb::Pipeline { operators: vec![operator], ..Default::default() });
        let deployment = pb::Deployment { pipeline, ..Default::default() };
        store.sweep(deployment.pipeline.iter());
        assert!(unused.exists());
        for path in [&unused, &store.path(ABC).unwrap()] {
            fs::File::open(path).unwrap().set_modified(SystemTime::now() - 2 * KEPT_UNUSED).unwrap();
        }
        store.sweep(deployment.pipeline.iter());
        assert!(store.has(&file) && !unused.exists());
    }
}
