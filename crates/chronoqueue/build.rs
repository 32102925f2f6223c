//! Compiles ChronoQueue's `.proto` files into Rust types and descriptors, without `protoc`.

use std::path::PathBuf;

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut compiler = protox::Compiler::new(["proto"])?;
    let files = compiler.include_imports(true).open_file("chronoqueue/queueservice.proto")?;
    let files = files.file_descriptor_set();
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("chronoqueue.descriptors"), files.encode_to_vec())?;
    let mut config = prost_build::Config::new();
    config.btree_map(["."]).enable_type_names().include_file("chronoqueue.rs");
    Ok(config.compile_fds(files)?)
}
