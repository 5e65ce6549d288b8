//! Copies a file or a tree to a sandbox, or from one. As with scp, a destination that is a directory is copied into.

use std::io;
use std::path::Path;

use futures_util::TryStreamExt;
use hatchway_api::guest::Operation;
use hatchway_api::guest::files::Query;
use hatchway_transfer::channel::{inlet, outlet};
use hatchway_transfer::{archive, at};
use http_body_util::BodyExt;
use tokio::task::spawn_blocking;

use crate::Error;
use crate::sandbox::{Sandbox, streamed};

const TAR: &str = "application/x-tar";

impl Sandbox {
    /// `progress` is told of each piece's size. `user` is empty for the default one.
    pub async fn upload(
        &self,
        source: &str,
        destination: &str,
        user: &str,
        progress: impl Fn(usize) + Send + 'static,
    ) -> Result<(), Error> {
        let root = Path::new(source).to_owned();
        root.metadata().map_err(at(&root))?;
        let (outlet, pieces) = outlet();
        let packing = spawn_blocking(move || archive::pack(&root, outlet));
        let query = Query {
            path: destination.into(),
            username: user.into(),
            name: archive::name_of(source).into(),
            ..Query::default()
        };
        let body = streamed(pieces.inspect_ok(move |piece| progress(piece.len())));
        match self.send(Operation::Unpack, &query.encode(), TAR, body, "").await {
            // If it was cut short at this end, that has the cause.
            Err(lost @ Error::Unreachable { .. }) => match packing.await {
                Ok(Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
                _ => Err(lost),
            },
            sent => sent.map(drop),
        }
    }

    pub async fn download(
        &self,
        source: &str,
        destination: &Path,
        user: &str,
        progress: impl Fn(usize),
    ) -> Result<(), Error> {
        let query = Query { path: source.into(), username: user.into(), ..Query::default() };
        let body = self.send(Operation::Pack, &query.encode(), TAR, Default::default(), "").await?;
        let cut = |_| io::Error::other("the transfer was cut short, as when a file shrinks or a sandbox is restarted");
        let (inlet, feeding) = inlet(body.into_data_stream().map_err(cut).inspect_ok(|piece| progress(piece.len())));
        let (destination, name) = (destination.to_owned(), archive::name_of(source).to_owned());
        let (unpacked, ()) = tokio::join!(spawn_blocking(move || archive::unpack(inlet, &destination, &name)), feeding);
        Ok(unpacked.map_err(io::Error::other)??)
    }
}
