//! Checks that `src/generated` is what the `.proto` files compile to.
//!
//! Those files are kept in the repository because a protobuf compiler would be a tenth of every
//! build. After a change to `proto`, run this test with `REGENERATE=1`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::Path;

use prost::Message;

const GENERATED: &str = "src/generated";

/// Writes the Rust types and the descriptors into `out`.
fn generate(out: &Path) {
    let mut compiler = protox::Compiler::new(["proto"]).unwrap();
    let files = compiler.include_imports(true).open_file("chronoqueue/queueservice.proto").unwrap();
    let files = files.file_descriptor_set();
    fs::write(out.join("chronoqueue.descriptors"), files.encode_to_vec()).unwrap();
    let mut config = prost_build::Config::new();
    config.out_dir(out).btree_map(["."]).enable_type_names().include_file("chronoqueue.rs");
    config.compile_fds(files).unwrap();
}

fn files_in(directory: &Path) -> BTreeMap<OsString, Vec<u8>> {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name(), fs::read(entry.path()).unwrap())).collect()
}

#[test]
fn the_generated_files_match_the_proto_files() {
    if std::env::var_os("REGENERATE").is_some() {
        generate(GENERATED.as_ref());
    }
    let fresh = tempfile::tempdir().unwrap();
    generate(fresh.path());
    assert!(
        files_in(fresh.path()) == files_in(GENERATED.as_ref()),
        "{GENERATED} is out of date; run `REGENERATE=1 scripts/test generated`"
    );
}
