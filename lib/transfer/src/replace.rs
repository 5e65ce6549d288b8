//! Writes a file whole or not at all.

use std::fs::{Metadata, Permissions};
use std::io::{self, BufRead, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

/// How the name of a file begins while it is being written.
const PARTIAL_PREFIX: &str = ".hatchway-partial-";

/// Whether it is a file that [`replace`] is still writing.
pub fn is_partial(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(PARTIAL_PREFIX.as_bytes()))
}

/// `mode` is for a new file: one that is replaced keeps its own. A link at `path` is replaced, and not followed.
pub fn replace(path: &Path, mode: u32, contents: &mut impl BufRead) -> io::Result<()> {
    let old = path.symlink_metadata().ok().filter(|old| !old.is_symlink());
    match &old {
        Some(old) if old.is_dir() => return Err(ErrorKind::IsADirectory.into()),
        Some(old) if !old.is_file() => return Err(io::Error::new(ErrorKind::InvalidInput, "not a regular file")),
        // Leave to change its directory is not leave to change it. One that is being run is busy, which is no bar.
        Some(_) => match std::fs::File::options().write(true).open(path) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err(error),
            _ => {}
        },
        None => {}
    }
    let mut partial = tempfile::Builder::new()
        .prefix(PARTIAL_PREFIX)
        .permissions(Permissions::from_mode(old.as_ref().map_or(mode, Metadata::mode) & 0o777))
        .tempfile_in(path.parent().ok_or(ErrorKind::IsADirectory)?)
        .map_err(|error| error.kind())?;
    if let Some(old) = old {
        // Only root may give a file away.
        _ = fchown(&partial, Some(old.uid()), Some(old.gid()));
        partial.as_file().set_permissions(Permissions::from_mode(old.mode() & 0o777))?;
    }
    while let piece @ [_, ..] = contents.fill_buf()? {
        partial.as_file_mut().write_all(piece)?;
        let length = piece.len();
        contents.consume(length);
    }
    Ok(partial.persist(path).map(drop)?)
}
