if(PKG_CONFIG_FOUND)
  pkg_check_modules(TRAINER QUIET IMPORTED_TARGET GLOBAL openblas zlib)
endif()
if(NOT TRAINER_FOUND)
  message(STATUS "Leaving out the trainer: it needs pkg-config, libopenblas-dev and zlib1g-dev")
  return()
endif()

add_library(cpu_network STATIC fashion_mnist/layers.c fashion_mnist/network.c)
target_include_directories(cpu_network PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(cpu_network PUBLIC batchfit PkgConfig::TRAINER m)

add_executable(train_fashion_mnist fashion_mnist/dataset.c fashion_mnist/train.c)
target_link_libraries(train_fashion_mnist PRIVATE cpu_network)
