//! Looking at files, and making, moving and removing them. All of it blocks.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hatchway_api::guest::files::{At, Entry, Found, Kind, Listing, Move};
use hatchway_api::guest::rpc::{Empty, Fault, FaultCode};
use hatchway_transfer::{at, is_partial};
use walkdir::WalkDir;

use super::users::{self, User};

const MOST_LISTED: usize = 500_000;

pub fn stat(user: &User, At { path, .. }: At) -> Result<Found, Fault> {
    found(&user.resolve(&path))
}

fn found(path: &Path) -> Result<Found, Fault> {
    let path: PathBuf = path.components().collect();
    // Below a file there is nothing, which is an answer and no mistake of the caller's.
    let absent =
        |error: io::Error| if error.kind() == ErrorKind::NotADirectory { ErrorKind::NotFound.into() } else { error };
    let metadata = path.symlink_metadata().map_err(absent).map_err(at(&path))?;
    Ok(Found { entry: entry(&path, &metadata, &users::names()) })
}

pub fn list(user: &User, At { path, depth, .. }: At) -> Result<Listing, Fault> {
    let (dir, names, mut entries) = (directory(user, &path)?, users::names(), Vec::new());
    fs::read_dir(&dir).map_err(at(&dir))?;
    // What goes meanwhile is left out, and so is what is in a subdirectory that the user may not read.
    for found in
        WalkDir::new(&dir).min_depth(1).max_depth(depth.max(1) as usize).sort_by_file_name().into_iter().flatten()
    {
        if entries.len() == MOST_LISTED {
            return Err(FaultCode::ResourceExhausted.saying(format!("a listing holds {MOST_LISTED} entries at most")));
        }
        entries.extend(
            found
                .metadata()
                .ok()
                .filter(|_| !is_partial(found.path()))
                .map(|metadata| entry(found.path(), &metadata, &names)),
        );
    }
    Ok(Listing { entries })
}

pub fn directory(user: &User, path: &str) -> Result<PathBuf, Fault> {
    let path: PathBuf = user.resolve(path).components().collect();
    match path.metadata().map_err(at(&path))?.is_dir() {
        true => Ok(path),
        false => Err(at(&path)(ErrorKind::NotADirectory.into()).into()),
    }
}

pub fn make_dir(user: &User, At { path, .. }: At) -> Result<Found, Fault> {
    let path = named(user, &path)?;
    match path.metadata() {
        Ok(old) if old.is_dir() => Err(ErrorKind::AlreadyExists.into()),
        Ok(_) => Err(ErrorKind::NotADirectory.into()),
        Err(_) => fs::create_dir_all(&path),
    }
    .map_err(at(&path))?;
    found(&path)
}

pub fn rename(user: &User, Move { source, destination }: Move) -> Result<Found, Fault> {
    let (source, destination) = (named(user, &source)?, named(user, &destination)?);
    source.symlink_metadata().map_err(at(&source))?;
    make_parents(&destination)?;
    fs::rename(&source, &destination).map_err(at(&destination))?;
    found(&destination)
}

/// With all that is in it. What is not there is as good as removed.
pub fn remove(user: &User, At { path, .. }: At) -> Result<Empty, Fault> {
    let path = named(user, &path)?;
    match path.symlink_metadata() {
        Ok(old) if old.is_dir() => fs::remove_dir_all(&path),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        _ => fs::remove_file(&path),
    }
    .map_err(at(&path))?;
    Ok(Empty {})
}

/// For a change. A path that was left out must not mean the user's whole directory.
pub fn named(user: &User, path: &str) -> Result<PathBuf, Fault> {
    match path {
        "" => Err(FaultCode::InvalidArgument.saying("the path is empty")),
        path => Ok(user.resolve(path).components().collect()),
    }
}

pub fn make_parents(path: &Path) -> io::Result<()> {
    let parent = path.parent().unwrap_or(path);
    let in_the_way = |error: io::Error| {
        if error.kind() == ErrorKind::AlreadyExists { ErrorKind::NotADirectory.into() } else { error }
    };
    fs::create_dir_all(parent).map_err(in_the_way).map_err(at(parent))
}

pub fn name_and_path(path: &Path) -> [String; 2] {
    [path.file_name().unwrap_or(path.as_os_str()), path.as_os_str()].map(|it| it.to_string_lossy().into_owned())
}

fn entry(path: &Path, metadata: &Metadata, [users, groups]: &[HashMap<u32, String>; 2]) -> Entry {
    let is_symlink = metadata.is_symlink();
    let is_dir = if is_symlink { path.metadata().ok().map(|target| target.is_dir()) } else { Some(metadata.is_dir()) };
    let letter = if is_symlink {
        'L'
    } else if metadata.is_dir() {
        'd'
    } else {
        '-'
    };
    let bits =
        "rwxrwxrwx".char_indices().map(|(place, bit)| if metadata.mode() & (0o400 >> place) == 0 { '-' } else { bit });
    let called = |names: &HashMap<u32, String>, id: u32| names.get(&id).cloned().unwrap_or_else(|| id.to_string());
    let symlink_target = is_symlink.then(|| path.canonicalize().or_else(|_| path.read_link()).unwrap_or_default());
    let [name, path] = name_and_path(path);
    Entry {
        name,
        kind: is_dir.map_or(Kind::Symlink, |is_dir| if is_dir { Kind::Directory } else { Kind::File }),
        path,
        size: metadata.len(),
        mode: metadata.mode() & 0o777,
        permissions: std::iter::once(letter).chain(bits).collect(),
        owner: called(users, metadata.uid()),
        group: called(groups, metadata.gid()),
        modified_time: metadata.modified().map(Into::into).unwrap_or_default(),
        symlink_target: symlink_target.map(|target| target.to_string_lossy().into_owned()),
        is_symlink,
    }
}
