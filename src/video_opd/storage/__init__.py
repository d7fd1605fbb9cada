"""What is stored on disk: schemas, migrations, signatures and the result cache. No torch."""
