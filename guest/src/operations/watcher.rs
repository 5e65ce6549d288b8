//! Watches a directory, or a tree. When changes have been missed it says so.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hatchway_api::guest::files::{At, Change, Event};
use hatchway_api::guest::rpc::{Fault, FaultCode};
use hatchway_api::secret::random_hex;
use hatchway_transfer::{at, is_partial};
use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tokio::net::unix::pipe;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use walkdir::WalkDir;

use super::files::directory;
use super::users::User;

/// The kernel queues as many again.
const QUEUED: usize = 16_384;
const MOST_POLLED: usize = 64;

pub enum Seen {
    Changed(Event),
    Overflow,
    Failed(Fault),
}

impl Seen {
    /// For a protocol that has no way to say that changes were missed.
    pub fn into_event(self) -> Result<Event, Fault> {
        match self {
            Self::Changed(event) => Ok(event),
            Self::Overflow => {
                Err(FaultCode::DataLoss
                    .saying("the watch overflowed and changes were missed; list the directory again"))
            }
            Self::Failed(fault) => Err(fault),
        }
    }
}

pub struct Watcher {
    seen: mpsc::Receiver<Seen>,
    _task: AbortOnDropHandle<()>,
}

impl Watcher {
    pub async fn start(user: Arc<User>, At { path, recursive, .. }: At) -> Result<Self, Fault> {
        let tree = user.does(move |user| Tree::new(directory(user, &path)?, recursive)).await?;
        // tokio has no type for inotify, and this one only watches a descriptor for being readable.
        let ready = pipe::Receiver::from_owned_fd_unchecked(tree.inotify.try_clone()?)?;
        let (sender, seen) = mpsc::channel(QUEUED);
        let task = tokio::spawn(async move {
            if let Err(fault) = follow(tree, &user, &ready, &sender).await {
                _ = sender.send(Seen::Failed(fault)).await;
            }
        });
        Ok(Self { seen, _task: AbortOnDropHandle::new(task) })
    }

    pub async fn next(&mut self) -> Seen {
        self.seen.recv().await.unwrap_or_else(|| Seen::Failed(FaultCode::NotFound.saying("the watch has ended")))
    }
}

async fn follow(
    mut tree: Tree,
    user: &Arc<User>,
    ready: &pipe::Receiver,
    sender: &mpsc::Sender<Seen>,
) -> Result<(), Fault> {
    while !tree.dirs.is_empty() {
        ready.readable().await?;
        // Readiness is cleared before the read, so that nothing which comes during it is slept through.
        _ = ready.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        loop {
            let seen;
            (tree, seen) = user.does(move |_| tree.read().map(|seen| (tree, seen))).await?;
            let Some(seen) = seen else { break };
            for each in seen {
                _ = sender.send(each).await;
            }
        }
    }
    Err(FaultCode::NotFound.saying("the directory that was watched has been removed"))
}

struct Tree {
    inotify: OwnedFd,
    root: PathBuf,
    recursive: bool,
    /// From the root, by watch descriptor.
    dirs: HashMap<i32, PathBuf>,
    /// The cookie of the rename that completes an upload.
    upload: Option<u32>,
}

impl Tree {
    fn new(root: PathBuf, recursive: bool) -> Result<Self, Fault> {
        let inotify =
            inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(|_| limit("max_user_instances"))?;
        let mut tree = Self { inotify, root, recursive, dirs: HashMap::new(), upload: None };
        tree.add(Path::new(""), |_| ())?;
        Ok(tree)
    }

    /// Each directory is watched before it is listed, so nothing that is made in it goes unseen.
    fn add(&mut self, top: &Path, mut found: impl FnMut(&Path)) -> Result<(), Fault> {
        let changes =
            WatchFlags::CREATE | WatchFlags::MODIFY | WatchFlags::DELETE | WatchFlags::ATTRIB | WatchFlags::MOVE;
        let mut waiting = vec![top.to_owned()];
        while let Some(dir) = waiting.pop() {
            let path = self.root.join(&dir);
            match inotify::add_watch(&self.inotify, &path, changes | WatchFlags::ONLYDIR | WatchFlags::EXCL_UNLINK) {
                Ok(descriptor) => _ = self.dirs.insert(descriptor, dir.clone()),
                Err(Errno::NOSPC) => return Err(limit("max_user_watches")),
                Err(error) if self.dirs.is_empty() => return Err(at(&path)(error.into()).into()),
                Err(_) => continue,
            }
            for entry in WalkDir::new(path)
                .min_depth(1)
                .max_depth(self.recursive.into())
                .into_iter()
                .flatten()
                .filter(|_| self.recursive)
            {
                let below = dir.join(entry.file_name());
                found(&below);
                waiting.extend(entry.file_type().is_dir().then_some(below));
            }
        }
        Ok(())
    }

    /// `None` when nothing is queued.
    fn read(&mut self) -> Result<Option<Vec<Seen>>, Fault> {
        let (mut buffer, mut queued) = ([MaybeUninit::uninit(); 32 * 1024], Vec::new());
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        while let Ok(event) = reader.next() {
            let name = event.file_name().map(|name| PathBuf::from(OsStr::from_bytes(name.to_bytes())));
            queued.push((event.wd(), event.events(), event.cookie(), name));
            if reader.is_buffer_empty() {
                break;
            }
        }
        let mut seen = Vec::new();
        for (descriptor, flags, cookie, name) in &queued {
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                self.add(Path::new(""), |_| ())?;
                seen.push(Seen::Overflow);
            } else if flags.contains(ReadFlags::IGNORED) {
                self.dirs.remove(descriptor);
            } else if let Some((dir, name)) = self.dirs.get(descriptor).zip(name.as_ref()) {
                self.note(&dir.join(name), *flags, *cookie, &mut seen)?;
            }
        }
        Ok((!queued.is_empty()).then_some(seen))
    }

    fn note(&mut self, path: &Path, flags: ReadFlags, cookie: u32, seen: &mut Vec<Seen>) -> Result<(), Fault> {
        let mut tell = |path: &Path, change| {
            seen.extend(
                (!is_partial(path)).then(|| Seen::Changed(Event { name: path.to_string_lossy().into_owned(), change })),
            );
        };
        let is_followed = self.recursive && flags.contains(ReadFlags::ISDIR);
        if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
            tell(path, Change::Create);
            if self.upload.take_if(|upload| *upload == cookie).is_some() {
                tell(path, Change::Write);
            } else if is_followed {
                self.add(path, |found| tell(found, Change::Create))?;
            }
        } else if flags.contains(ReadFlags::MOVED_FROM) {
            tell(path, Change::Rename);
            self.upload = is_partial(path).then_some(cookie).or(self.upload);
            if is_followed {
                for (descriptor, _) in self.dirs.extract_if(|_, dir| dir.starts_with(path)) {
                    _ = inotify::remove_watch(&self.inotify, descriptor);
                }
            }
        } else if flags.contains(ReadFlags::DELETE) {
            tell(path, Change::Remove);
        } else {
            tell(path, if flags.contains(ReadFlags::MODIFY) { Change::Write } else { Change::Chmod });
        }
        Ok(())
    }
}

fn limit(name: &str) -> Fault {
    FaultCode::ResourceExhausted.saying(format!("there are too many watches; raise fs.inotify.{name} in the sandbox"))
}

/// Watchers that a client asks for their events. One that is forgotten makes way, the longest unasked first.
#[derive(Default)]
pub struct Polled(Mutex<VecDeque<(String, Watcher)>>);

impl Polled {
    pub fn keep(&self, watcher: Watcher) -> String {
        let (mut all, id) = (self.0.lock(), random_hex(8));
        all.truncate(MOST_POLLED - 1);
        all.push_front((id.clone(), watcher));
        id
    }

    pub fn remove(&self, id: &str) -> Result<Watcher, Fault> {
        let mut all = self.0.lock();
        let found = all.iter().position(|(known, _)| known == id).and_then(|place| all.remove(place));
        Ok(found.ok_or_else(|| FaultCode::NotFound.saying("there is no such watcher"))?.1)
    }

    pub fn events(&self, id: String) -> Result<Vec<Event>, Fault> {
        let mut watcher = self.remove(&id)?;
        let events = std::iter::from_fn(|| watcher.seen.try_recv().ok()).map(Seen::into_event).collect();
        self.0.lock().push_front((id, watcher));
        events
    }
}
