//! That the tests which the docs name exist.

use std::path::Path;

#[test]
fn each_guarantee_of_the_threat_model_names_tests_that_exist() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = walkdir::WalkDir::new(root)
        .into_iter()
        .filter_entry(|entry| entry.depth() != 1 || entry.file_name() != "target");
    let files: Vec<_> = files.map(|entry| entry.unwrap().into_path()).collect();
    let is_test = |module: &str, name: &str| {
        let sources = files.iter().filter(|path| path.ends_with(format!("{module}.rs")));
        sources.map(|path| std::fs::read_to_string(path).unwrap()).any(|source| {
            let lines: Vec<_> = source.lines().collect();
            lines.windows(2).any(|pair| {
                pair[0].contains("#[") && pair[0].contains("test") && pair[1].contains(&format!("fn {name}("))
            })
        })
    };
    let page = std::fs::read_to_string(root.join("docs/security.md")).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with("Guarantees")).unwrap();
    let rows: Vec<_> =
        section.lines().filter(|line| line.starts_with("| ") && !line.starts_with("| guarantee")).collect();
    assert!(!rows.is_empty());
    for row in rows {
        let named: Vec<_> = row.split('`').filter_map(|quoted| quoted.split_once("::")).collect();
        assert!(!named.is_empty(), "no test holds {row}");
        for (module, name) in named {
            assert!(is_test(module, name), "there is no test {module}::{name}");
        }
    }
}
