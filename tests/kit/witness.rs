fn main() -> anyhow::Result<()> {
    hatchway_testkit::witness::main(std::env::args().skip(1))
}
