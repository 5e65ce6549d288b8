//! An archive from a sandbox, which `hatchway cp` unpacks on the user's own machine.

use std::fs;

use hatchway_transfer::archive::unpack;
use tar::{EntryType, Header};

/// Each line is an entry: its type, its name, and a link's target. Each byte of a path stands for one component, and a
/// path has at most four, so that even a breach stays inside the scratch directory.
pub fn archive(input: &[u8]) -> bool {
    let scratch = tempfile::tempdir().unwrap();
    let parent = scratch.path().join(["deep"; 24].join("/"));
    let (destination, outside) = (parent.join("destination"), parent.join("outside"));
    fs::create_dir_all(&outside).unwrap();
    fs::write(outside.join("file"), "kept").unwrap();
    let path = |word: Option<&[u8]>| {
        let components = word.unwrap_or_default().iter().take(4);
        let names = ["root", "a", "b", "..", ".", "outside", "file", "destination"];
        components.map(|byte| names[usize::from(*byte) % names.len()]).collect::<Vec<_>>().join("/")
    };
    let mut bytes = Vec::new();
    for line in input.split(|byte| *byte == b'\n').take(6) {
        let (mut words, mut header) = (line.split(|byte| *byte == b' '), Header::new_old());
        header.set_entry_type(EntryType::new(*words.next().and_then(<[u8]>::first).unwrap_or(&b'0')));
        let raw = header.as_old_mut();
        for (field, text) in [(&mut raw.name, path(words.next())), (&mut raw.linkname, path(words.next()))] {
            field[..text.len()].copy_from_slice(text.as_bytes());
        }
        header.set_size(0);
        header.set_mode(0o755);
        header.set_cksum();
        bytes.extend(header.as_bytes());
    }
    bytes.extend([0; 1024]);
    let unpacked = unpack(&bytes[..], &destination, "root");

    let names = |dir| fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>();
    assert!(names(&parent).iter().all(|name| name == "destination" || name == "outside"));
    assert!(parent.ancestors().skip(1).take(24).all(|above| fs::read_dir(above).unwrap().count() == 1));
    assert_eq!(names(&outside), ["file"]);
    assert_eq!(fs::read_to_string(outside.join("file")).unwrap(), "kept");
    unpacked.is_ok()
}

pub fn archives() -> Vec<Vec<u8>> {
    vec![b"5 0\n5 01\n0 016\n2 02 35\n0 06".into(), b"0 0".into()]
}
