<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>

  <groupId>weir</groupId>
  <artifactId>weir-storm-example</artifactId>
  <version>0.1.0</version>
  <packaging>pom</packaging>
  <description>Builds the topology together with the library, so that nothing has to be installed</description>

  <modules>
    <module>../../clients/java/common</module>
    <module>../../clients/java/storm</module>
    <module>job</module>
  </modules>
</project>
