//! A file or a tree as a tar archive, parents first. Its first entry is its root.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Component, Path, PathBuf};

use tar::{Archive, Builder, EntryType, Header, HeaderMode};
use walkdir::WalkDir;

use crate::channel::Outlet;
use crate::{at, replace};

/// In place of a file that could not be read, with the reason as its contents. The rest are still copied.
const FAILURE: u8 = b'E';
const BLOCK: u64 = 512;
/// For what comes before an entry's contents, such as a long name, which tar would hold in memory whatever its size.
const LARGEST_HEAD: u64 = 1 << 20;

/// What a copy of `source` is called in a directory. Empty for `dir/.`, whose contents go there.
pub fn name_of(source: &str) -> &str {
    source
        .trim_end_matches('/')
        .rsplit('/')
        .next()
        .filter(|name| !matches!(*name, "." | ".." | "~"))
        .unwrap_or_default()
}

/// Links are packed as links, but for `root` itself.
pub fn pack(root: &Path, outlet: Outlet) -> io::Result<()> {
    let (mut archive, top) = (Builder::new(outlet), Path::new(root.file_name().unwrap_or("root".as_ref())));
    for found in WalkDir::new(root) {
        let mut header = Header::new_gnu();
        let path = found.as_ref().map_or_else(|error| error.path().unwrap_or(root), |entry| entry.path()).to_owned();
        let name: PathBuf = top.join(path.strip_prefix(root).unwrap_or(top)).components().collect();
        match found
            .map_err(|error| error.into_io_error().unwrap_or(ErrorKind::Other.into()))
            .and_then(|_| examine(&path, root, &mut header))
        {
            Ok(Contents::None) => archive.append_data(&mut header, name, io::empty())?,
            Ok(Contents::Link(target)) => archive.append_link(&mut header, name, target)?,
            Ok(Contents::File(file)) => {
                let size = header.size()?;
                archive.append_data(&mut header, name, io::empty())?;
                archive.get_mut().copy(&file, size).map_err(at(&path))?;
                archive.get_mut().write_all(&[0; BLOCK as usize][..(size.next_multiple_of(BLOCK) - size) as usize])?;
            }
            Err(error) => {
                let reason = at(&path)(error).to_string();
                header.set_entry_type(EntryType::new(FAILURE));
                header.set_size(reason.len() as u64);
                archive.append_data(&mut header, top.join("not-copied"), reason.as_bytes())?;
            }
        }
    }
    archive.into_inner()?.finish()
}

enum Contents {
    None,
    Link(PathBuf),
    File(File),
}

fn examine(path: &Path, root: &Path, header: &mut Header) -> io::Result<Contents> {
    let metadata = if path == root { path.metadata() } else { path.symlink_metadata() }?;
    header.set_metadata_in_mode(&metadata, HeaderMode::Complete);
    match metadata.file_type() {
        kind if kind.is_dir() => Ok(Contents::None),
        kind if kind.is_symlink() => path.read_link().map(Contents::Link),
        kind if kind.is_file() => File::open(path).map(Contents::File),
        _ => Err(io::Error::new(ErrorKind::InvalidInput, "not a regular file")),
    }
}

/// Puts the archive's root at `destination`, or at `name` in it if that is a directory, whatever the archive calls it.
/// Nothing is written anywhere else, or through a link below it.
pub fn unpack(archive: impl Read, destination: &Path, name: &str) -> io::Result<()> {
    if name != name_of(name) {
        return Err(malformed("its name is a path"));
    }
    let root = match destination.is_dir() {
        true => destination.join(name),
        false if destination.as_os_str().as_encoded_bytes().ends_with(b"/") => {
            return Err(at(destination)(ErrorKind::NotFound.into()));
        }
        false => destination.to_owned(),
    };
    let root = root.canonicalize().unwrap_or(root);
    let allowance = std::cell::Cell::new(LARGEST_HEAD);
    let mut archive = Archive::new(Rationed { inner: archive, allowance: &allowance });
    // The directories above the last entry, each seen to be one. An entry may be only in one of these.
    let mut parents = Vec::<PathBuf>::new();
    let (mut buffer, mut failures, mut first_failure) = (vec![0; 256 * 1024], 0, String::new());
    for (number, entry) in archive.entries()?.enumerate() {
        let entry = entry?;
        let (kind, mode, size) = (entry.header().entry_type(), entry.header().mode().unwrap_or(0o644), entry.size());
        allowance.set(size.saturating_add(LARGEST_HEAD));
        if kind.as_byte() == FAILURE {
            failures += 1;
            entry.take(if failures == 1 { 4096 } else { 0 }).read_to_string(&mut first_failure)?;
            continue;
        }
        let path = locate(&root, &entry.path()?)?;
        if number > 0 || path != root {
            parents.truncate(
                1 + parents
                    .iter()
                    .rposition(|it| Some(&**it) == path.parent())
                    .ok_or_else(|| malformed("an entry is out of place"))?,
            );
        }
        let made = match kind {
            EntryType::Directory => make_dir(&path, mode).map(|()| parents.push(path.clone())),
            EntryType::Symlink if path != root => make_link(&entry.link_name()?.unwrap_or_default(), &path),
            EntryType::Regular => {
                replace(&path, mode, &mut Exactly { entry, left: size, buffer: &mut buffer, held: 0..0 })
            }
            _ => Err(malformed("it is no file, directory or link")),
        };
        made.map_err(at(&path))?;
        allowance.set(LARGEST_HEAD);
    }
    // To the body's own end, which shows that the archive was not cut between two entries.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    match failures {
        0 => Ok(()),
        1 => Err(io::Error::other(format!("{first_failure}; all else was copied"))),
        _ => Err(io::Error::other(format!("{first_failure}; all but that and {} more was copied", failures - 1))),
    }
}

fn locate(root: &Path, name: &Path) -> io::Result<PathBuf> {
    let below = name.components().skip(1).map(|component| match component {
        Component::Normal(name) => Ok::<&OsStr, _>(name),
        _ => Err(malformed("a name leads out of it")),
    });
    std::iter::once(Ok(root.as_os_str())).chain(below).collect()
}

fn make_dir(path: &Path, mode: u32) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(old) if old.is_dir() => Ok(()),
        Ok(_) => Err(ErrorKind::NotADirectory.into()),
        Err(_) => DirBuilder::new().mode(mode & 0o777 | 0o700).create(path),
    }
}

fn make_link(target: &Path, path: &Path) -> io::Result<()> {
    if path.symlink_metadata().is_ok() {
        fs::remove_file(path)?;
    }
    symlink(target, path)
}

fn malformed(why: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("the archive is refused: {why}"))
}

struct Rationed<'a, R> {
    inner: R,
    allowance: &'a std::cell::Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buf)?;
        self.allowance
            .set(self.allowance.get().checked_sub(count as u64).ok_or_else(|| malformed("a name is too long"))?);
        Ok(count)
    }
}

/// An entry's contents. tar alone would take an archive that ends early for a shorter file.
struct Exactly<'a, R> {
    entry: R,
    left: u64,
    buffer: &'a mut [u8],
    held: std::ops::Range<usize>,
}

impl<R: Read> BufRead for Exactly<'_, R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.held.is_empty() {
            self.held = 0..self.left.min(self.buffer.len() as u64) as usize;
            self.entry.read_exact(&mut self.buffer[self.held.clone()])?;
            self.left -= self.held.len() as u64;
        }
        Ok(&self.buffer[self.held.clone()])
    }

    fn consume(&mut self, count: usize) {
        self.held.start += count;
    }
}

impl<R: Read> Read for Exactly<'_, R> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buf)?;
        self.consume(count);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut archive = Builder::new(Vec::new());
        for (kind, name, text) in entries {
            let mut header = Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(*kind);
            let contents = if kind.is_file() { text.as_bytes() } else { b"" };
            header.set_link_name_literal(text).unwrap();
            header.set_size(contents.len() as u64);
            header.set_cksum();
            archive.append(&header, contents).unwrap();
        }
        archive.into_inner().unwrap()
    }

    #[test]
    fn an_archive_writes_nothing_outside_its_root() {
        use EntryType::{Directory, Link, Regular, Symlink};
        let top = (Directory, "a", "");
        for entries in [
            &[top, (Regular, "a/../victim", "x")][..],
            &[top, (Symlink, "a/out", ".."), (Regular, "a/out/victim", "x")],
            &[top, (Symlink, "a/out", ".."), (Directory, "a/out", ""), (Regular, "a/out/victim", "x")],
            &[(Symlink, "a", "."), (Regular, "a/victim", "x")],
            &[top, (Link, "a/same", "../victim")],
            &[(Regular, "a", "x"), (Regular, "victim", "x")],
        ] {
            let dir = tempfile::tempdir().unwrap();
            fs::write(dir.path().join("victim"), "old").unwrap();
            assert!(unpack(&archive(entries)[..], dir.path(), "asked").is_err(), "{entries:?}");
            assert_eq!(fs::read(dir.path().join("victim")).unwrap(), b"old", "{entries:?}");
        }
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("victim"), "old").unwrap();
        let entries = [top, (Symlink, "a/link", "../victim"), (Regular, "a/link", "new")];
        unpack(&archive(&entries)[..], dir.path(), "asked").unwrap();
        assert_eq!(["victim", "asked/link"].map(|it| fs::read(dir.path().join(it)).unwrap()), [b"old", b"new"]);
    }

    #[test]
    fn an_archive_that_is_cut_short_leaves_the_old_file() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("file"), "old").unwrap();
        assert!(unpack(&archive(&[(EntryType::Regular, "a", "new text")])[..515], dir.path(), "file").is_err());
        assert_eq!(fs::read(dir.path().join("file")).unwrap(), b"old");
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
    }
}
