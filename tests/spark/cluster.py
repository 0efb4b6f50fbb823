"""A Spark cluster on this machine's loopback, whose executors are processes of their own."""

import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def spark_session(executors, settings=None):
    import pyspark
    from pyspark.sql import SparkSession

    os.environ |= {
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "localhost",
        "SPARK_HOME": str(Path(pyspark.__file__).parent),
        "SPARK_SCALA_VERSION": "2.13",
        "PYSPARK_PYTHON": sys.executable,
    }
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"SPARK_WORKER_DIR": folder, "SPARK_LOCAL_DIRS": folder}
        settings = {
            "spark.master": f"local-cluster[{executors},1,1024]",
            "spark.driver.host": "127.0.0.1",
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.log.level": "ERROR",
            "spark.sql.warehouse.dir": folder,
            "spark.sql.shuffle.partitions": "4",
            "spark.scheduler.minRegisteredResourcesRatio": "1",
        } | (settings or {})
        with SparkSession.builder.config(map=settings).getOrCreate() as spark:
            yield spark
