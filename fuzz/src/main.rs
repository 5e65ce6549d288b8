//! Runs the target that `FUZZ_TARGET` names under libFuzzer, with its seeds put in the directory `FUZZ_CORPUS`.

#![no_main]

use std::sync::LazyLock;

use hatchway_fuzz::{TARGETS, Target};

static CHOSEN: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("FUZZ_TARGET names a target")
});

libfuzzer_sys::fuzz_target!(
    init: {
        let corpus = std::env::var("FUZZ_CORPUS").expect("FUZZ_CORPUS names a directory");
        for (number, seed) in (CHOSEN.seeds)().iter().enumerate() {
            std::fs::write(format!("{corpus}/seed-{number}"), seed).expect("the corpus can be written");
        }
    },
    |input: &[u8]| {
        (CHOSEN.check)(input);
    }
);
