//! An order and its job commit together, and so do the job's result and its ack.
//!
//! `cargo run --example orders -- postgres://user@localhost/database`

use std::error::Error;
use std::time::Duration;

use millpond::{Broker, Delivery, Receive, postgres};
use tokio_postgres::{Client, NoTls};

const QUEUE: &str = "rust-receipts";

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let url = std::env::args().nth(1).ok_or("give the URL of a PostgreSQL database")?;
    // This installs millpond's schema if it is missing. Only waiting for jobs needs a broker.
    let broker = Broker::open(&url).await?;
    let (mut client, connection) = tokio_postgres::connect(&url, NoTls).await?;
    tokio::spawn(connection);
    let table = "create temporary table orders (id serial primary key, is_receipt_sent boolean)";
    client.batch_execute(table).await?;

    place_order(&mut client).await?;
    // The receive commits by itself, so an attempt that crashes its worker still counts.
    for job in broker.receive(QUEUE, Receive::new().wait(Duration::from_secs(10))).await? {
        send_receipt(&mut client, &job).await?;
    }

    let row = client.query_one("select id from orders where is_receipt_sent", &[]).await?;
    println!("sent the receipt for order {}", row.get::<_, i32>(0));
    Ok(broker.close().await?)
}

async fn place_order(client: &mut Client) -> Result<(), Box<dyn Error>> {
    let transaction = client.transaction().await?;
    let order =
        transaction.query_one("insert into orders default values returning id", &[]).await?;
    postgres::send(&transaction, QUEUE, order.get::<_, i32>(0).to_string()).await?;
    Ok(transaction.commit().await?)
}

async fn send_receipt(client: &mut Client, job: &Delivery) -> Result<(), Box<dyn Error>> {
    let order: i32 = std::str::from_utf8(&job.body)?.parse()?;
    let transaction = client.transaction().await?;
    transaction
        .execute("update orders set is_receipt_sent = true where id = $1", &[&order])
        .await?;
    // If the lease has been lost this fails, and the update is rolled back.
    postgres::ack(&transaction, QUEUE, &job.receipt).await?;
    Ok(transaction.commit().await?)
}
