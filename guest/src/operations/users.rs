//! Who an operation is done as. The files are read directly, since a static binary can load no name service.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hatchway_api::guest::rpc::{Fault, FaultCode};
use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

#[derive(Debug)]
pub struct User {
    pub name: String,
    pub home: PathBuf,
    pub shell: String,
    /// Where its commands start, and its relative paths lead from.
    pub dir: PathBuf,
    /// Absent for the guest's own user.
    pub ids: Option<Ids>,
}

#[derive(Debug, Clone)]
pub struct Ids {
    pub uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
}

impl User {
    /// The guest's own, if `name` is empty.
    pub fn find(name: &str, workdir: Option<&Path>) -> Result<Arc<Self>, Fault> {
        let own = geteuid().as_raw();
        let is_meant = |(entry, id): &(Vec<String>, u32)| if name.is_empty() { *id == own } else { entry[0] == name };
        let (entry, uid) = match table("/etc/passwd", 7).find(is_meant) {
            Some(found) => found,
            None if name.is_empty() => {
                let variable = |name| std::env::var(name).unwrap_or_default();
                (["USER", "", "", "", "", "HOME", "SHELL"].map(variable).into(), own)
            }
            None => return Err(FaultCode::Unauthenticated.saying(format!("the sandbox has no user {name:?}"))),
        };
        let ids = match entry[3].parse() {
            _ if uid == own => None,
            Ok(gid) if own == 0 => {
                let joined = table("/etc/group", 4).filter(|(group, _)| group[3].split(',').any(|it| it == name));
                let groups = joined.map(|(_, gid)| gid).chain([gid]).map(Gid::from_raw).collect();
                Some(Ids { uid: Uid::from_raw(uid), gid: Gid::from_raw(gid), groups })
            }
            _ => {
                return Err(
                    FaultCode::PermissionDenied.saying(format!("the guest is not root, so it cannot act as {name}"))
                );
            }
        };
        let home = PathBuf::from(&entry[5]);
        let dir = workdir.or(Some(&*home).filter(|home| home.is_dir())).unwrap_or("/".as_ref()).to_owned();
        let shell = if entry[6].is_empty() { "/bin/sh" } else { &entry[6] }.to_owned();
        Ok(Arc::new(Self { name: entry[0].clone(), home, shell, dir, ids }))
    }

    pub fn resolve(&self, path: &str) -> PathBuf {
        match path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')) {
            Some(rest) => self.home.join(rest.trim_start_matches('/')),
            None => self.dir.join(path),
        }
    }

    /// On a thread that may block, and that has this user's permissions meanwhile.
    pub fn does<T: Send + 'static, Work: FnOnce(&Self) -> Result<T, Fault> + Send + 'static>(
        self: &Arc<Self>,
        work: Work,
    ) -> impl Future<Output = Result<T, Fault>> + use<T, Work> {
        let user = self.clone();
        let doing = tokio::task::spawn_blocking(move || {
            let _restored = user.ids.as_ref().map(Ids::borrow_thread).transpose().map_err(std::io::Error::from)?;
            work(&user)
        });
        async { doing.await.map_err(|panic| FaultCode::Internal.saying(panic))? }
    }
}

impl Ids {
    /// For good. It allocates nothing, so it may come between fork and exec.
    pub fn assume(&self) -> rustix::io::Result<()> {
        set_thread_groups(&self.groups)?;
        set_thread_res_gid(self.gid, self.gid, self.gid)?;
        set_thread_res_uid(self.uid, self.uid, self.uid)
    }

    fn borrow_thread(&self) -> rustix::io::Result<Restore> {
        let restore = Restore(getegid(), getgroups()?);
        set_thread_groups(&self.groups)?;
        set_thread_res_gid(None, self.gid, None)?;
        set_thread_res_uid(None, self.uid, None)?;
        Ok(restore)
    }
}

struct Restore(Gid, Vec<Gid>);

impl Drop for Restore {
    fn drop(&mut self) {
        let restored = set_thread_res_uid(None, Uid::ROOT, None).and_then(|()| set_thread_res_gid(None, self.0, None));
        // The thread's next work would be done as this user.
        if restored.and_then(|()| set_thread_groups(&self.1)).is_err() {
            std::process::abort();
        }
    }
}

/// The names of users and of groups, by id.
pub fn names() -> [HashMap<u32, String>; 2] {
    ["/etc/passwd", "/etc/group"].map(|file| table(file, 3).map(|(mut entry, id)| (id, entry.swap_remove(0))).collect())
}

/// The entries that have at least `fields`, each with its id.
fn table(file: &str, fields: usize) -> impl Iterator<Item = (Vec<String>, u32)> {
    let text = String::from_utf8_lossy(&std::fs::read(file).unwrap_or_default()).into_owned();
    let entries: Vec<Vec<_>> = text.lines().map(|line| line.split(':').map(String::from).collect()).collect();
    entries
        .into_iter()
        .filter(move |entry| entry.len() >= fields)
        .filter_map(|entry| entry[2].parse().ok().map(|id| (entry, id)))
}
